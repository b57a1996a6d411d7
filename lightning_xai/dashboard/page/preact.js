// Preact sets users' text as text, and no module sets HTML.
export const { html, useEffect, useRef, useState } = htmPreact;
