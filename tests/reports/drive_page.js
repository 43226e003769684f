// Uses the page as a person would, and leaves what it saw in the document.
{
  const all = selector => [...document.querySelectorAll(selector)];
  const frame = name => all(".frame").find(box => box.textContent === name);
  const width = name => frame(name).offsetWidth / frame("all").offsetWidth;
  const seen = { title: document.title, images: document.images.length };
  seen.requests = performance.getEntriesByType("resource").length;
  seen.busiest = document.querySelector("#functions td").textContent;
  seen.framesNamedLikeMarkup = all(".frame").filter(box => box.textContent === seen.busiest).length;

  seen.widthBefore = width("branch");
  frame("branch").click();
  seen.widthZoomed = width("branch");
  document.querySelector("#flame-reset").click();
  seen.widthReset = width("branch");

  const search = document.querySelector("#flame-search");
  search.value = "sum(";
  search.dispatchEvent(new Event("input"));
  seen.matches = all(".frame.match").map(box => box.textContent);
  seen.matchSummary = document.querySelector("#flame-matches").textContent;

  const heading = all("#functions th").find(cell => cell.textContent === "calls");
  const calls = () => all("#functions tbody tr").map(row => Number(row.cells[heading.cellIndex].textContent.replaceAll(",", "")));
  heading.querySelector("button").click();
  seen.mostCalls = calls();
  heading.querySelector("button").click();
  seen.fewestCalls = calls();

  const bytes = JSON.stringify([...new TextEncoder().encode(JSON.stringify(seen))]);
  document.body.append(Object.assign(document.createElement("output"), { id: "observed", textContent: bytes }));
}
