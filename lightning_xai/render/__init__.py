"""From reports to what people see: pictures, Markdown, and the places they are written to."""
