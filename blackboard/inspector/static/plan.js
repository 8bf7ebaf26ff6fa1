// A plan's graph, from left to right, with each node's status and dropped attempts.
import { button, fill, h, span, svg } from "./dom.js";
import { badge, plural, tone } from "./words.js";

const NODE = { width: 150, height: 48 };
const GAP = { x: 34, y: 10 };

export function createPlan(board) {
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
    const { places, routes, width, height } = arrange(plan);
    const node =
      plan.nodes.find(({ id }) => id === chosen) ?? plan.nodes.find((n) => n.dropped_count);
    const wires = svg("svg", { width, height, "aria-hidden": "true" }, routes.map(wire));
    const cards = plan.nodes.map((each) => card(each, places.get(each.id), each === node));
    fill(graph, h("div", { style: { width: `${width}px`, height: `${height}px` } }, wires, cards));
    fill(about, node && describe(node));
  }

  function card({ id, role, state, dropped_count }, { x, y }, pressed) {
    const style = {
      left: `${x}px`,
      top: `${y}px`,
      width: `${NODE.width}px`,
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

  function describe({ id, job, reason, dropped, dropped_count }) {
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
      reason && h("p", {}, reason),
      gates.map((edge) => h("p", {}, `Gate from ${edge.parent} `, badge(edge.gate))),
      earlier > 0 &&
        h("p", { class: "hint" }, `${plural(earlier, "earlier attempt")} in the audit region`),
      dropped.map(attempt),
    ];
  }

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

/** Put each node one column after its parents. Edges that skip a column run underneath. */
function arrange({ nodes, edges }) {
  const places = new Map();
  const columns = [];
  const into = Map.groupBy(edges, (edge) => edge.child);
  for (const { id } of nodes) {
    const parents = (into.get(id) ?? []).map((edge) => places.get(edge.parent)).filter(Boolean);
    const column = Math.max(-1, ...parents.map((parent) => parent.column)) + 1;
    const place = { column, parents, x: column * (NODE.width + GAP.x), reach: column };
    for (const parent of parents) parent.reach = Math.max(parent.reach, column);
    (columns[column] ??= []).push(place);
    places.set(id, place);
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
    width: columns.length * (NODE.width + GAP.x) - GAP.x,
  };
}

function wire({ from, to, gate }) {
  const [x, y1, y2] = [from.x + NODE.width, from.y + NODE.height / 2, to.y + NODE.height / 2];
  const hop = (start, a, b) =>
    `C${start + GAP.x / 2} ${a} ${start + GAP.x / 3} ${b} ${start + GAP.x - 6} ${b}`;
  const isLong = to.column > from.column + 1;
  const detour = isLong ? `${hop(x, y1, from.track)}H${to.x - GAP.x}` : "";
  const y = isLong ? from.track : y1;
  const diamond = `M${to.x - GAP.x / 2 - 3} ${(y + y2) / 2 - 7}l7 7l-7 7l-7 -7z`;
  return [
    svg("path", { class: "wire", d: `M${x} ${y1}${detour}${hop(to.x - GAP.x, y, y2)}` }),
    svg("path", { class: "arrow", d: `M${to.x} ${y2}l-6 -3.5v7z` }),
    gate &&
      svg("path", { class: `gate ${tone(gate)}`, d: diamond }, svg("title", {}, `Gate: ${gate}`)),
  ];
}
