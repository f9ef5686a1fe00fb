// Calls the gRPC door with @grpc/grpc-js, and prints what it heard: node gateway_client.js PROTO ADDRESS
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [proto, address] = process.argv.slice(2);
const { Gateway } = grpc.loadPackageDefinition(loader.loadSync(proto)).app_supervisor.v1;

function connect(options) {
  const client = new Gateway(address, grpc.credentials.createInsecure(), options);
  const request = (handler, payload) => ({ app: "one", handler, payload: Buffer.from(payload) });
  const call = (handler, payload, options = {}) =>
    new Promise((resolve) =>
      client.Call(request(handler, payload), options, (error, reply) =>
        resolve(error ? [error.code, error.details] : String(reply.payload)),
      ),
    );
  return { call, stream: (handler, payload) => client.Stream(request(handler, payload)) };
}

async function main() {
  const { call, stream } = connect({});
  const large = "0123456789".repeat(300000);
  const heard = { items: [], compressed: [] };
  heard.many = await Promise.all(Array.from({ length: 500 }, (_, n) => call("echo", `${n}`)));
  heard.large = (await call("raw", large)) === large;
  for (const algorithm of [1, 2]) {
    const compressing = connect({ "grpc.default_compression_algorithm": algorithm });
    heard.compressed.push((await compressing.call("raw", large)) === large);
  }
  for await (const item of stream("count", "2000")) heard.items.push(Number(item.payload));
  heard.refused = await call("refuse", JSON.stringify({ message: " 100% é ", code: "not_found" }));
  heard.tooLarge = (await call("raw", large.repeat(3)))[0];
  heard.late = (await call("forever", "", { deadline: Date.now() + 200 }))[0];
  for await (const _ of stream("endless", "")) break;
  process.stdout.write(JSON.stringify(heard), () => process.exit(0));
}

main();
