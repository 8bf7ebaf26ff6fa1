// The only place where elements are made. Strings become text nodes, and never markup.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter(Boolean);

export const h = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const span = (classes, ...children) => h("span", { class: classes }, children);

export const button = (attributes, ...children) =>
  h("button", { type: "button", ...attributes }, children);

/** Replace the children. The keyboard's focus stays on the one with the same `data-key`. */
export function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...present(children));
  if (!key) return;
  const same = [...element.querySelectorAll("[data-key]")].find((one) => one.dataset.key === key);
  same?.focus({ preventScroll: true });
}

export const notice = (title, ...children) =>
  h("div", { class: "notice" }, h("h2", {}, title), children);
