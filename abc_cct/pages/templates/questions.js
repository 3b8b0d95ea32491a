// An answer is kept as the text of its cell in the CSV.
const { key, header, none, products, questions } = JSON.parse(document.getElementById("data").text);
const answers = JSON.parse(localStorage.getItem(key) ?? "{}"), cards = [];
const stranger = "not in the catalog";  // Here, "none of these" would mean the few that are shown.

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function show() {
  for (const { id, card } of cards) {
    for (const button of card.querySelectorAll("button")) button.ariaPressed = button.value === answers[id];
    const typed = products.find(({ cell }) => cell === answers[id])?.name ?? answers[id] ?? "";
    card.querySelector("output").value = card.querySelector("[aria-pressed=true]") ? "" : typed;
  }
  const count = Object.keys(answers).length;
  document.getElementById("count").textContent = `${count} of ${questions.length} answered`;
}

function answer(some, cell) {
  for (const { id } of some) cell ? (answers[id] = cell) : delete answers[id];
  show();
  localStorage.setItem(key, JSON.stringify(answers));
}

function nameBox(parent, placeholder, use) {
  const box = add(parent, "input", { placeholder, ariaLabel: placeholder });
  box.setAttribute("list", "products");
  box.onchange = () => {
    const name = box.value.trim().normalize();
    const product = products.find((each) => each.name.trim() === name);
    box.value = "";
    if (product) use(product.cell);
    else if (name && confirm(`Add "${name}" as a new product?`)) use(`new: ${name}`);
  };
}

function addCard(parent, question) {
  const card = add(parent, "article", { tabIndex: 0 }), place = cards.push({ id: question.id, card }) - 1;
  const go = (step) => cards[place + step]?.card.focus();
  const choose = (cell) => { answer([question], cell); go(1); };
  const keys = { ArrowDown: () => go(1), ArrowUp: () => go(-1), Backspace: () => answer([question]) };
  const option = (parent, press, name, value, className = "") => {
    keys[press] = () => choose(value);
    const button = add(parent, "button", { value, className, onclick: keys[press] });
    add(add(button, "span"), "kbd", { textContent: press }).after(name);
    return button;
  };

  const figure = add(card, "figure");
  add(figure, "img", { src: question.picture, alt: "The photo" });
  add(figure, "figcaption", { textContent: question.row[0] });
  question.likeliest.forEach((index, rank) => {
    const { name, cell, picture } = products[index], button = option(card, rank + 1, name, cell, "product");
    button.prepend(add(button, "img", { src: picture, alt: "" }));
  });
  const others = add(card, "div", { className: "others" });
  option(others, "n", stranger, none);
  option(others, "?", "cannot tell", "?");
  nameBox(others, "Another product", choose);
  add(others, "output");
  card.onkeydown = (event) => {
    if (event.target.tagName === "INPUT" || event.ctrlKey || event.metaKey || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  };
}

for (const [index, group] of Map.groupBy(questions, (each) => (each.known ? each.likeliest[0] : -1))) {
  const { name, cell } = products[index] ?? { name: `a product that is ${stranger}`, cell: none };
  const section = add(document.body, "section"), heading = add(section, "div", { className: "heading" });
  const all = (cell) => answer(group.filter(({ id }) => !answers[id]), cell);
  add(heading, "h2", { textContent: `Seems to be ${name}` });
  if (group.length > 1) {
    add(heading, "button", { textContent: "Confirm the unanswered", onclick: () => all(cell) });
    nameBox(heading, "Or name them all", all);
  }
  for (const question of group) addCard(section, question);
}
for (const { name } of products) add(document.getElementById("products"), "option", { value: name });

document.getElementById("save").onclick = () => {
  const rows = [header, ...questions.map(({ id, row }) => row.with(2, answers[id] ?? ""))];
  const lines = rows.map((row) => row.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n");
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "answers.csv" }).click();
};
show();
cards.find(({ id }) => !answers[id])?.card.focus({ preventScroll: true });
