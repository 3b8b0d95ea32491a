// The parts that the page is built of. Names enter them only as text.
const $ = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("aria-") || name === "role") made.setAttribute(name, value);
    else made[name] = value;
  }
  made.append(...children.filter(Boolean));
  return made;
}

function image(src, alt = "") {
  return src && element("img", { loading: "lazy", src, alt, draggable: false });
}

// A picture that a click, a tap or a pinch on a trackpad enlarges. It follows the mouse, or scrolls.
function zoomable(src, alt) {
  const frame = element("div", { className: "zoom", tabIndex: 0, scale: 1 }, image(src, alt));
  const place = ({ clientX, clientY }) => {
    const { left, top } = frame.getBoundingClientRect();
    return [clientX - left, clientY - top];
  };
  frame.zoomTo = (wanted, [x, y] = [frame.clientWidth / 2, frame.clientHeight / 2]) => {
    const scale = Math.min(Math.max(wanted, 1), 8), growth = scale / frame.scale;
    const left = (frame.scrollLeft + x) * growth - x, top = (frame.scrollTop + y) * growth - y;
    frame.style.setProperty("--scale", (frame.scale = scale));
    frame.scrollTo(left, top);
  };
  frame.zoomOn = (at) => frame.zoomTo(frame.scale < 4 ? 2 * frame.scale : 1, at);
  frame.onclick = (event) => frame.zoomOn(place(event));
  frame.onwheel = (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    frame.zoomTo(frame.scale * Math.exp(-event.deltaY / 200), place(event));
  };
  frame.onpointermove = (event) => {
    if (event.pointerType === "mouse") frame.scrollTo(...place(event).map((at) => at * (frame.scale - 1)));
  };
  return frame;
}

// The second half of a double click would land on whatever the first brought up. So after a change,
// an area takes no click for half a second, and it never takes one that the browser counts as a second.
function clickGuard(area) {
  let timer;
  area.addEventListener("click", (event) => {
    const isEarly = area.hasAttribute("aria-disabled") || event.detail > 1;
    if (isEarly && event.detail && event.target.closest(".option, .group button")) event.stopPropagation();
  }, true);
  return () => {
    area.setAttribute("aria-disabled", true);
    clearTimeout(timer);
    timer = setTimeout(() => area.removeAttribute("aria-disabled"), 500);
  };
}
