// Looks up rows by id and by key, both from one release. Run it with Node 18 or newer:
//
//     node examples/lookup.mjs
//
// docs/serving.md publishes the table and starts the cluster. If a later request fails with the
// code version_gone, start again from the first.

async function lookUp(table, body, version) {
  const response = await fetch(`http://127.0.0.1:8480/v1/tables/${table}/lookup`, {
    method: "POST",
    headers: version ? { "Shardwell-Version": version } : {},
    body: JSON.stringify(body),
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(`${answer.code}: ${answer.detail}`);
  return { ...answer, versionId: response.headers.get("Shardwell-Version") };
}

const byId = await lookUp("shoppers", { slot: "shopper", ids: ["ada", "linus"] });
const keys = [6560819053698855451n].map(String); // a BigInt, which is Ada's key
const byKey = await lookUp("shoppers", { keys }, byId.versionId);
console.log(JSON.stringify({ byId, byKey }));
