// Touch and keys for a plot. uPlot itself knows only the mouse.

const DRAG_PX = 12;

export function addGestures(holder, plot) {
  let from = null;
  const place = ({ clientX }) => Math.max(0, Math.min(plot.width, clientX - plot.chart.over.getBoundingClientRect().left));
  const whenTouched = (type, handle) => holder.addEventListener(type, (event) => event.pointerType === "touch" && handle(event));

  whenTouched("pointerdown", (event) => plot.point((from = place(event))));
  whenTouched("pointermove", (event) => {
    if (from === null) return;
    const to = place(event);
    plot.point(to);
    plot.chart.setSelect({ left: Math.min(from, to), width: Math.abs(to - from), top: 0, height: plot.chart.over.clientHeight }, false);
  });
  for (const type of ["pointerup", "pointercancel"]) {
    whenTouched(type, () => {
      if (type === "pointercancel" || plot.chart.select.width < DRAG_PX) plot.chart.setSelect({ width: 0 }, false);
      plot.select();
      from = null;
    });
  }

  holder.addEventListener("keydown", (event) => {
    const { chart } = plot;
    const places = chart.data[0];
    if (!places.length || event.ctrlKey || event.metaKey || event.altKey) return;
    const at = Math.min(chart.cursor.idx ?? places.length - 1, places.length - 1);
    const stride = event.shiftKey ? 10 : 1;
    const index = { ArrowLeft: at - stride, ArrowRight: at + stride, Home: 0, End: places.length }[event.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (index !== undefined) plot.point(chart.valToPos(places[Math.max(0, Math.min(places.length - 1, index))], "x"));
    else if (factor) plot.zoom.by(factor, places[at]);
    else if (event.key === "0") plot.zoom.out();
    else return;
    event.preventDefault();
  });
}
