// The page is a function of its state, and `redraw` changes in the document only what differs.
// So elements last, and with them clicks, focus and selections. Strings only ever become text.

const LONGEST_PRESS_MS = 1000;
const SETTLE_MS = 500; // the longest gap within a double click, and about the time that it takes to see a change
const SLIP_PIXELS = 16; // how far a hand drifts meanwhile
const CONTROLS = "a, button, summary, label, select, [type=checkbox], [type=radio]";

class Shape {
  constructor(name, props, children) {
    Object.assign(this, { name, props, children });
  }
}

// `h("a.quiet", { href }, "text")`. The props may be left out. They are attributes, listeners,
// a `key` for an element that may move among its siblings, and `created`, which gets the new element.
export function h(tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  return new Shape(name, { class: classes.join(" ") || null, ...props }, rest);
}

// Without a key, a child is known by its place, which one that is absent keeps too.
function* identified(children, path = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* identified(child, `${path}${index}.`);
    else if (child instanceof Shape) yield [`${child.name} ${path} ${child.props.key ?? `#${index}`}`, child];
    else if (child || child === 0) yield [`${path}${index}`, String(child)];
  }
}

const drawn = new WeakMap();

function setProps(element, state, props) {
  const before = state.props;
  state.props = props;
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name === "key" || name === "created") continue;
    if (name.startsWith("on")) {
      state.listener ??= (event) => {
        if (event.type === "submit") event.preventDefault();
        state.props[`on${event.type}`]?.(event);
        if (event.type === "input") draw(); // at once, so that an Enter which follows acts on all that was typed
        else redraw();
      };
      element.addEventListener(name.slice(2), state.listener);
    } else if ((name === "value" || name === "checked") && element.matches("input, select")) {
      if (String(element[name]) !== String(value)) element[name] = value;
    } else if (value !== before[name]) {
      if (name === "style") element.style.cssText = value; // the page's policy forbids the attribute
      else if (value == null || value === false) element.removeAttribute(name);
      else element.setAttribute(name, value === true ? "" : value);
    }
  }
}

function patch(element, children, props, created) {
  if (!drawn.has(element)) drawn.set(element, { props: {}, nodes: new Map() });
  const state = drawn.get(element);
  const wanted = new Map(identified(children));
  for (const [id, node] of state.nodes) {
    if (wanted.has(id)) continue;
    state.nodes.delete(id);
    node.remove();
  }
  let next = element.firstChild;
  for (const [id, child] of wanted) {
    const isText = typeof child === "string";
    let node = state.nodes.get(id);
    if (!node) {
      state.nodes.set(id, (node = isText ? new Text() : document.createElement(child.name)));
      if (child.props?.created) created.push(() => child.props.created(node));
    }
    if (!isText) patch(node, child.children, child.props, created);
    else if (node.data !== child) node.data = child;
    if (node === next) next = next.nextSibling;
    else element.insertBefore(node, next);
  }
  setProps(element, state, props);
}

let draw = null;
let isDue = false;
let press = null;
let pointer = null;

export function redraw() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    if (press === null) draw();
  });
}

function release() {
  clearTimeout(press);
  press = null;
  redraw();
}

// The controls within SLIP_PIXELS of the pointer, each with its place and with what a click on it would mean.
function nearPointer() {
  const near = new Map();
  for (const control of pointer ? document.querySelectorAll(CONTROLS) : []) {
    const { left, right, top, bottom } = control.getBoundingClientRect();
    const { clientX: x, clientY: y } = pointer;
    const distance = Math.max(left - x, x - right, top - y, y - bottom);
    if (distance > SLIP_PIXELS) continue;
    const meaning = control.matches("a, button") && (control.ariaLabel ?? control.textContent);
    near.set(control, { place: `${left} ${top}`, meaning, isPointedAt: distance <= 0 });
  }
  return near;
}

// What a change brings to the pointer is not what the user aimed at, so it takes no click for a moment.
export function shieldingNewcomers(change) {
  const before = nearPointer();
  change();
  for (const [control, now] of nearPointer()) {
    const then = before.get(control);
    const hasStayed = then?.meaning === now.meaning && (then.place === now.place || (then.isPointedAt && now.isPointedAt));
    if (!hasStayed) control.animate({ pointerEvents: ["none", "none"], opacity: [0.5, 1] }, SETTLE_MS);
  }
}

// While a button is held down nothing is drawn, or its row might move away before the click is complete.
export function mount(root, view) {
  draw = () => shieldingNewcomers(() => {
    const created = [];
    patch(root, view(), {}, created);
    for (const call of created) call();
  });
  addEventListener("pointermove", (event) => (pointer = event));
  addEventListener("pointerdown", (event) => {
    pointer = event;
    clearTimeout(press);
    press = setTimeout(release, LONGEST_PRESS_MS);
  });
  addEventListener("pointerup", release);
  addEventListener("pointercancel", release);
  redraw();
}
