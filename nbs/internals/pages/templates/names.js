// Finding products by what is typed.
const NEW = /^(new\s*:\s*)+/i;

function words(name) {
  const bare = name.toLowerCase().normalize("NFKD").replace(/[\u0300-\u036f\p{Cf}]/gu, "");
  return bare.match(/[^\s_\p{Pd}.,'’]+/gu) ?? [];
}

// Names with the same plain form are one product's. Digits stay apart, as 1.5 is not 15.
function plain(name) {
  return words(name).reduce((all, word) => all + (/\d$/.test(all) && /^\d/.test(word) ? " " : "") + word, "");
}

function letterPairs(text) {
  return new Set([...` ${text}`].map((letter, at, all) => letter + (all[at + 1] ?? " ")));
}

function searchable(option) {
  const form = plain(option.name);
  return { ...option, form, pairs: letterPairs(form) };
}

// Returns the options with this very name, or else with its plain form.
function named(options, name) {
  const exact = options.filter((each) => each.name === name), form = plain(name);
  return exact.length || !form ? exact : options.filter((each) => each.form === form || each.also?.includes(form));
}

function holding(options, name) {
  const typed = words(name);
  return options.filter(({ form }) => typed.every((word) => form.includes(word)));
}

// Returns the options that hold every typed word, and then those that the name may be a slip for.
function resembling(options, name) {
  const pairs = [...letterPairs(plain(name))], same = named(options, name), holders = new Set(holding(options, name));
  const scored = options.map((option) => {
    const likeness = (2 * pairs.filter((pair) => option.pairs.has(pair)).length) / (pairs.length + option.pairs.size);
    return { option, score: likeness + holders.has(option) + same.includes(option) };
  });
  return scored.filter(({ score }) => score >= 0.4).sort((a, b) => b.score - a.score).map(({ option }) => option);
}
