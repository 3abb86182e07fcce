"use strict";
const element = (id) => document.getElementById(id);
const task = JSON.parse(element("task").textContent);
const search = element("search");
const folded = (text) => text.normalize("NFKC").toLowerCase().replaceAll("_", " ").trim();
const names = task.classes.map((each) => folded(each.name));
// Where classes are called 0 to 9, the key 3 must not mean the third likeliest.
const numberKeys = !names.some((name) => /^\d/.test(name));

// One for each image so far: a class's position, or null for a skip.
let answers = [];
let choices = [];
let marked = 0;

function matching(shortlist) {
  const query = folded(search.value);
  const likeliestFirst = [...new Set([...shortlist, ...names.keys()])];
  const rank = (at) => (names[at] === query ? 0 : names[at].startsWith(query) ? 1 : 2);
  const found = likeliestFirst.filter((at) => names[at].includes(query));
  return found.sort((first, second) => rank(first) - rank(second));
}

function choiceButton(at, place, numbered) {
  const button = document.createElement("button");
  const key = document.createElement("kbd");
  key.textContent = numbered ? place + 1 : "";
  button.append(key, task.classes[at].name);
  button.onclick = () => answer(at);
  return button;
}

function mark(place) {
  const buttons = element("choices").children;
  buttons[marked]?.classList.remove("current");
  marked = Math.max(0, Math.min(place, choices.length - 1));
  buttons[marked]?.classList.add("current");
  buttons[marked]?.scrollIntoView({ block: "nearest" });
}

function show() {
  const image = task.images[answers.length];
  const skipped = answers.filter((at) => at === null).length;
  const left = task.images.length - answers.length;
  element("count").textContent = `${answers.length - skipped} labelled, ${skipped} skipped, ${left} left`;
  element("progress").value = answers.length / task.images.length;
  element("undo").disabled = !answers.length;
  element("question").hidden = !image;
  element("done").hidden = Boolean(image);
  if (!image) return element("save").focus();
  element("image").src = image.address ?? "";
  element("name").textContent = image.name;
  new Image().src = task.images[answers.length + 1]?.address ?? "";
  choices = matching(image.shortlist);
  const numbered = numberKeys && !search.value ? image.shortlist.length : 0;
  element("choices").replaceChildren(...choices.map((at, i) => choiceButton(at, i, i < numbered)));
  mark(0);
  search.focus();
}

function change(changed) {
  answers = changed;
  search.value = "";
  show();
  localStorage.setItem(task.key, JSON.stringify(answers));
}

function answer(at) {
  if (at !== undefined && answers.length < task.images.length) change([...answers, at]);
}

function undo() {
  change(answers.slice(0, -1));
}

function save() {
  const cell = (at) => task.classes[at]?.cell ?? "";
  const row = (image, i) => [image.cell, cell(answers[i]), cell(image.shortlist[0])].join(",");
  const text = [task.header, ...task.images.map(row), ""].join("\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = task.file;
  link.click();
}

function action(event) {
  if (event.ctrlKey || event.metaKey) return { s: save, z: undo }[event.key];
  if (event.target !== search && event.key !== "ArrowLeft") return undefined;
  const always = {
    Enter: () => answer(choices[marked]),
    ArrowDown: () => mark(marked + 1),
    ArrowUp: () => mark(marked - 1),
    Escape: () => change(answers),
  };
  if (event.key in always || search.value) return always[event.key];
  if (numberKeys && /^[1-9]$/.test(event.key)) return () => answer(choices[event.key - 1]);
  return { " ": () => answer(null), ArrowLeft: undo }[event.key];
}

document.onkeydown = (event) => {
  const act = event.isComposing ? undefined : action(event);
  if (!act) return;
  event.preventDefault();
  // A key that is held down must not answer for images that nobody has seen.
  if (!event.repeat || ["ArrowDown", "ArrowUp"].includes(event.key)) act();
};
document.onclick = () => search.focus();
search.oninput = show;
element("skip").onclick = () => answer(null);
element("undo").onclick = undo;
element("save").onclick = save;
try {
  answers = JSON.parse(localStorage.getItem(task.key)) ?? [];
} finally {
  show();
}
