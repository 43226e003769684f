// Hot, changing code on the main thread and two workers.
const { Worker, isMainThread, parentPort, workerData } = require("worker_threads");

function churn(rounds) {
  let sum = 0;
  const shapes = [{ x: 1 }, { x: 2.5, y: 1 }, { y: 0, x: "3" }];
  for (let n = 0; n < rounds; n++) {
    sum = (sum + Number(shapes[Math.floor((3 * n) / rounds)].x) + [n, n % 7].reduce((a, b) => a ^ b)) % 1000003;
  }
  return sum;
}

if (isMainThread) {
  const rounds = Number(process.argv[2]);
  const answers = [1, 2].map(() => new Promise((done) => new Worker(__filename, { workerData: rounds }).on("message", done)));
  const own = churn(rounds);
  Promise.all(answers).then((all) => console.log(own, all));
} else {
  parentPort.postMessage(churn(workerData));
}
