"""The XAI tab of TensorBoard and the HTML report. It reads stored runs, and imports no torch."""
