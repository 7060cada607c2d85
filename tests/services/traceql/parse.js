// Prints, for each TraceQL query among the arguments, the offsets at which Grafana's grammar fails.
import { parser } from "@grafana/lezer-traceql";

function errorsIn(query) {
  const offsets = [];
  parser.parse(query).iterate({ enter: (node) => void (node.type.isError && offsets.push(node.from)) });
  return offsets;
}

console.log(JSON.stringify(process.argv.slice(2).map(errorsIn)));
