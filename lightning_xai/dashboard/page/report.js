// In an HTML report, the answers are in the page. In TensorBoard this is null.
const embedded = document.getElementById("embedded");
export const REPORT = embedded && JSON.parse(embedded.textContent);

// Whether a question can be answered, so that a report has no link that leads nowhere.
export const canAsk = (question) => !REPORT || JSON.stringify(question) in REPORT.answers;

export const source = (picture) =>
  `data:image/jpeg;base64,${picture.jpeg ?? REPORT.pictures[picture.shared]}`;
