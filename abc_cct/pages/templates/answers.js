// The answers: each is the text of its cell in the CSV, under its photo's id.
// The browser keeps them for all tabs, so every change starts from what is stored now.
class Answers {
  constructor(key) {
    Object.assign(this, { key, cells: {}, history: [], areKept: true });
  }

  // Once the browser has refused its storage, the answers live in this tab alone.
  withStorage(use) {
    try {
      if (this.areKept) use(localStorage);
    } catch {
      this.areKept = false;
    }
  }

  load() {
    this.withStorage((storage) => (this.cells = { ...JSON.parse(storage.getItem(this.key)) }));
  }

  write(cells) {
    Object.assign(this.cells, cells);
    this.withStorage((storage) => storage.setItem(this.key, JSON.stringify(this.cells)));
  }

  of(question) {
    return this.cells[question.id];
  }

  // Gives the questions one answer, as one step. Without a cell, it clears theirs.
  give(questions, cell) {
    this.load();
    this.history.push({ questions, cell, before: { ...this.cells } });
    this.write(Object.fromEntries(questions.map(({ id }) => [id, cell])));
  }

  // Takes back the last step, except what another tab has changed since, and returns its questions.
  undo() {
    this.load();
    const { questions, cell, before } = this.history.pop();
    const ours = questions.filter((each) => this.of(each) === cell);
    this.write(Object.fromEntries(ours.map(({ id }) => [id, before[id]])));
    return questions;
  }

  table(header, questions) {
    const filled = (each) => each.row.map((cell, at) => (header[at] === "label" ? this.of(each) ?? "" : cell));
    const line = (row) => row.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n";
    return "\ufeff" + [header, ...questions.map(filled)].map(line).join("");
  }
}

// A browser renames a download whose name is taken. This name is taken only by a file with the same answers.
function fileName(table) {
  let hash = 0x811c9dc5; // FNV-1a.
  for (const letter of table) hash = Math.imul(hash ^ letter.codePointAt(0), 0x01000193) >>> 0;
  const now = new Date(), day = new Date(now - 60000 * now.getTimezoneOffset()).toISOString().slice(0, 10);
  return `answers-${day}-${hash.toString(36)}.csv`;
}
