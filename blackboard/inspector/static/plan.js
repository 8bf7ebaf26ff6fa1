// A plan's graph, from left to right, with each node's status and dropped attempts.
import { button, fill, h, span, svg } from "./dom.js";
import { badge, plural, tone } from "./words.js";

const NODE = { narrowest: 120, widest: 190, height: 48 };
const GAP = { x: 34, y: 10 };
const PADDING_PX = 32;
const GATE_SIGNS = { approved: "M-3 0l2 2.5l4 -5", refused: "M-2.5 -2.5l5 5m0 -5l-5 5" };

export function createPlan(board, signal) {
  const mission = span("hint");
  const graph = h("div", { class: "graph" });
  const about = h("div", { class: "about" });
  const element = h(
    "details",
    { class: "plan", open: "", hidden: "" },
    h("summary", {}, h("b", {}, "Plan"), mission),
    graph,
    about,
  );
  let plan = null;
  let chosen = null;
  let shownAt = null;

  function draw() {
    mission.textContent = mission.title = plan.mission ?? plan.unavailable;
    if (plan.unavailable) return;
    const { places, routes, width, height } = arrange(plan, element.clientWidth - PADDING_PX);
    const node = plan.nodes.find(({ id }) => id === chosen) ?? mostUrgent(plan);
    // The chosen node's edges are drawn last, and so on top, and the gates above them all.
    const isNear = ({ parent, child }) => [parent, child].includes(node?.id);
    routes.sort((one, other) => isNear(one) - isNear(other));
    const wires = svg(
      "svg",
      { width, height, "aria-hidden": "true" },
      routes.map((route) => svg("g", { class: isNear(route) && "near" }, wire(route))),
      routes.map(gateMark),
    );
    const cards = plan.nodes.map((each) => card(each, places.get(each.id), each === node));
    fill(graph, h("div", { style: { width: `${width}px`, height: `${height}px` } }, wires, cards));
    fill(about, node && describe(node));
  }

  function card({ id, role, state, dropped_count }, { x, y, width }, pressed) {
    const style = {
      left: `${x}px`,
      top: `${y}px`,
      width: `${width}px`,
      height: `${NODE.height}px`,
    };
    const onclick = () => {
      chosen = id;
      draw();
    };
    return button(
      {
        class: `node ${tone(state)}`,
        style,
        title: `${id} ${role}`,
        "data-key": id,
        "aria-pressed": String(pressed),
        onclick,
      },
      h("b", {}, id),
      span(
        "",
        span("state", state),
        dropped_count > 0 && span("dropped", ` · ${dropped_count} dropped`),
      ),
    );
  }

  function describe({ id, job, state, reason, dropped, dropped_count }) {
    const attempt = ({ attempt, sequence, faults, more_faults }) =>
      button(
        {
          class: "attempt",
          "data-key": `attempt ${sequence}`,
          onclick: () => board.jump(sequence),
        },
        h("b", {}, `Attempt ${attempt} dropped`),
        span("hint", ` at #${sequence}`),
        faults.map((fault) => span("fault", fault)),
        more_faults > 0 && span("hint", `and ${plural(more_faults, "more fault")}`),
      );
    const gates = plan.edges.filter((edge) => edge.child === id && edge.gate);
    const earlier = dropped_count - dropped.length;
    return [
      h("p", {}, h("b", {}, id), " ", span("hint", job)),
      reason && h("p", {}, badge(state), " ", reason),
      gates.map(gateLine),
      dropped.toReversed().map(attempt),
      earlier > 0 &&
        h("p", { class: "hint" }, `${plural(earlier, "earlier attempt")} in the audit region`),
    ];
  }

  let drawnWidth;
  const resizing = new ResizeObserver(() => {
    if (plan && element.clientWidth !== drawnWidth) requestAnimationFrame(() => plan && draw());
    drawnWidth = element.clientWidth;
  });
  resizing.observe(element);
  signal.addEventListener("abort", () => resizing.disconnect());

  return {
    element,
    async show({ at }) {
      if (at === shownAt) return;
      plan = await board.ask("plan", { at });
      shownAt = at;
      element.hidden = !plan;
      if (plan) draw();
    },
  };
}

/** The node to describe until the reader picks one. */
function mostUrgent({ nodes, edges }) {
  const behind = (state) => {
    const edge = edges.find(({ gate }) => gate?.state === state);
    return nodes.find(({ id }) => id === edge?.child);
  };
  return (
    nodes.find(({ state }) => state === "failed") ??
    behind("refused") ??
    behind("waiting") ??
    nodes.find((node) => node.dropped_count)
  );
}

const gateLine = ({ parent, gate: { state, question, by, reason } }) =>
  h(
    "p",
    { class: "gate-line" },
    `Gate from ${parent} `,
    badge(state),
    by && ` by ${by}`,
    reason && `: ${reason}`,
    question && [" ", span("hint", question)],
  );

/** Put each node one column after its parents. Edges that skip a column run underneath. */
function arrange({ nodes, edges }, available) {
  const places = new Map();
  const columns = [];
  const into = Map.groupBy(edges, (edge) => edge.child);
  for (const { id } of nodes) {
    const parents = (into.get(id) ?? []).map((edge) => places.get(edge.parent)).filter(Boolean);
    const column = Math.max(-1, ...parents.map((parent) => parent.column)) + 1;
    const place = { column, parents, reach: column };
    for (const parent of parents) parent.reach = Math.max(parent.reach, column);
    (columns[column] ??= []).push(place);
    places.set(id, place);
  }
  const share = Math.floor((available + GAP.x) / columns.length) - GAP.x;
  const width = Math.max(NODE.narrowest, Math.min(NODE.widest, share));
  for (const place of places.values()) {
    Object.assign(place, { x: place.column * (width + GAP.x), width });
  }
  const pitch = NODE.height + GAP.y;
  const tallest = Math.max(...columns.map((column) => column.length));
  const floor = tallest * pitch - GAP.y;
  const pull = ({ parents }) => parents.reduce((sum, { y }) => sum + y, 0) / (parents.length || 1);
  for (const column of columns) {
    column.sort((one, other) => pull(one) - pull(other));
    column.forEach((place, n) => (place.y = (n + (tallest - column.length) / 2) * pitch));
  }
  // A node's long edges share a track. Later nodes take the nearer ones, so that fewer cross.
  const freeUpTo = [];
  for (const place of columns.flat().reverse()) {
    if (place.reach <= place.column + 1) continue;
    const free = freeUpTo.findIndex((column) => column >= place.reach);
    const track = free < 0 ? freeUpTo.length : free;
    freeUpTo[track] = place.column;
    place.track = floor + (track + 1) * GAP.y;
  }
  return {
    places,
    routes: edges
      .map((edge) => ({ ...edge, from: places.get(edge.parent), to: places.get(edge.child) }))
      .filter(({ from, to }) => from && to),
    height: floor + freeUpTo.length * GAP.y,
    width: columns.length * (width + GAP.x) - GAP.x,
  };
}

function wire({ from, to }) {
  const [x, y1, y2] = [from.x + from.width, from.y + NODE.height / 2, to.y + NODE.height / 2];
  const hop = (start, a, b) =>
    `C${start + GAP.x / 2} ${a} ${start + GAP.x / 3} ${b} ${start + GAP.x - 6} ${b}`;
  const isLong = to.column > from.column + 1;
  const detour = isLong ? `${hop(x, y1, from.track)}H${to.x - GAP.x}` : "";
  const y = isLong ? from.track : y1;
  return [
    svg("path", { class: "wire", d: `M${x} ${y1}${detour}${hop(to.x - GAP.x, y, y2)}` }),
    svg("path", { class: "arrow", d: `M${to.x} ${y2}l-6 -3.5v7z` }),
  ];
}

/** A long edge's gate lies on its track, clear of the edges that cross between two columns. */
function gateMark({ parent, child, from, to, gate }) {
  if (!gate) return null;
  const [x, y] =
    to.column > from.column + 1
      ? [to.x - GAP.x - 16, from.track]
      : [to.x - GAP.x / 2 - 3, (from.y + to.y + NODE.height) / 2];
  return svg(
    "g",
    { class: `gate ${tone(gate.state)}`, transform: `translate(${x} ${y})` },
    svg("title", {}, `Gate from ${parent} to ${child}: ${gate.state}`),
    svg("path", { d: "M0 -8L8 0L0 8L-8 0Z" }),
    GATE_SIGNS[gate.state] && svg("path", { class: "sign", d: GATE_SIGNS[gate.state] }),
  );
}
