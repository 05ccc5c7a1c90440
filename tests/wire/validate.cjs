// Reads [{schema, pointer, value}] on stdin, and prints whether strict Ajv finds each one valid.
const fs = require("node:fs");
const Ajv = require("ajv/dist/2020");

const ajv = new Ajv({ strict: true });
const verdicts = JSON.parse(fs.readFileSync(0, "utf8")).map(({ schema, pointer, value }) => {
  if (!ajv.getSchema(schema)) ajv.addSchema(JSON.parse(fs.readFileSync(schema, "utf8")), schema);
  return ajv.validate(schema + pointer, value);
});
console.log(JSON.stringify(verdicts));
