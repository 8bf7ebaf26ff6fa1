// A plan's graph, from left to right, with each node's status and dropped attempts.
import { button, fill, h, span, svg } from "./dom.js";
import { badge, plural, tone } from "./words.js";

const NODE = { width: 148, height: 52 };
const GAP = { x: 36, y: 10 };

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
    const node = plan.nodes.find(({ id }) => id === chosen) ?? plan.nodes.find((n) => n.dropped_count);
    const wires = svg("svg", { width, height, "aria-hidden": "true" }, routes.map(wire));
    const cards = plan.nodes.map((each) => card(each, places.get(each.id), each === node));
    fill(graph, h("div", { style: { width: `${width}px`, height: `${height}px` } }, wires, cards));
    fill(about, node && describe(node));
  }

  function card({ id, role, state, dropped_count }, { x, y }, pressed) {
    const style = { left: `${x}px`, top: `${y}px`, width: `${NODE.width}px`, height: `${NODE.height}px` };
    const onclick = () => {
      chosen = id;
      draw();
    };
    return button(
      { class: `node ${tone(state)}`, style, title: `${id} ${role}`, "data-key": id, "aria-pressed": String(pressed), onclick },
      h("b", {}, id),
      span("", span("state", state), dropped_count > 0 && span("dropped", ` · ${dropped_count} dropped`)),
    );
  }

  function describe({ id, job, reason, dropped, dropped_count }) {
    const attempt = ({ attempt, sequence, writes, faults, more_faults }) =>
      button(
        { class: "attempt", "data-key": `attempt ${sequence}`, onclick: () => board.jump(sequence) },
        h("b", {}, `Attempt ${attempt} dropped`),
        span("hint", ` with ${plural(writes, "write")}, at #${sequence}`),
        faults.map((fault) => span("fault", fault)),
        more_faults > 0 && span("hint", `and ${plural(more_faults, "more fault")}`),
      );
    const gates = plan.edges.filter((edge) => edge.child === id && edge.gate);
    const earlier = dropped_count - dropped.length;
    return [
      h("p", {}, h("b", {}, id), " ", span("hint", job)),
      reason && h("p", {}, reason),
      gates.map((edge) => h("p", {}, `Gate from ${edge.parent} `, badge(edge.gate))),
      earlier > 0 && h("p", { class: "hint" }, `${plural(earlier, "earlier attempt")} in the audit region`),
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

/** Put each node one column after its parents. An edge keeps a slot in each column it skips. */
function arrange({ nodes, edges }) {
  const places = new Map();
  const columns = [];
  const routes = [];
  const slot = (column, height, parents) => {
    const made = { column, height, parents, x: column * (NODE.width + GAP.x) };
    (columns[column] ??= []).push(made);
    return made;
  };
  const into = Map.groupBy(edges, (edge) => edge.child);
  for (const { id } of nodes) {
    const incoming = (into.get(id) ?? []).filter((edge) => places.has(edge.parent));
    const column = Math.max(-1, ...incoming.map((edge) => places.get(edge.parent).column)) + 1;
    const paths = incoming.map(({ parent, gate }) => {
      const stops = [places.get(parent)];
      while (stops.at(-1).column + 1 < column) {
        stops.push(slot(stops.at(-1).column + 1, 0, [stops.at(-1)]));
      }
      return { stops, gate };
    });
    const place = slot(column, NODE.height, paths.map(({ stops }) => stops.at(-1)));
    places.set(id, place);
    routes.push(...paths.map(({ stops, gate }) => ({ stops: [...stops, place], gate })));
  }
  const extent = (column) => column.reduce((sum, each) => sum + each.height + GAP.y, -GAP.y);
  const height = Math.max(...columns.map(extent));
  const pull = ({ parents }) => parents.reduce((sum, each) => sum + middle(each), 0) / (parents.length || 1);
  for (const column of columns) {
    let y = (height - extent(column)) / 2;
    for (const each of column.sort((one, other) => pull(one) - pull(other))) {
      each.y = y;
      y += each.height + GAP.y;
    }
  }
  return { places, routes, height, width: columns.length * (NODE.width + GAP.x) - GAP.x };
}

const middle = (slot) => slot.y + slot.height / 2;

function wire({ stops, gate }) {
  const hops = stops.slice(1).map((to, n) => {
    const [y1, y2, bend] = [middle(stops[n]), middle(to), to.x - GAP.x / 2];
    return `C${bend} ${y1} ${bend} ${y2} ${to.x} ${y2}${to.height ? "" : `h${NODE.width}`}`;
  });
  const [before, last] = stops.slice(-2);
  const [x, y] = [last.x - GAP.x / 2, (middle(before) + middle(last)) / 2];
  return [
    svg("path", { class: "wire", d: `M${stops[0].x + NODE.width} ${middle(stops[0])}${hops.join("")}` }),
    svg("path", { class: "arrow", d: `M${last.x} ${middle(last)}l-6 -3.5v7z` }),
    gate &&
      svg(
        "path",
        { class: `gate ${tone(gate)}`, d: `M${x} ${y - 7}l7 7l-7 7l-7 -7z` },
        svg("title", {}, `Gate: ${gate}`),
      ),
  ];
}
