// A tool loop with the Vercel AI SDK's defaults. Arguments: "stream" or "json", and the prompt.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const require = createRequire(`${process.env.PACKAGES}/`);
const { generateText, jsonSchema, stepCountIs, streamText, tool } = require("ai");
const { openai } = require("@ai-sdk/openai");

const [mode, prompt] = process.argv.slice(2);
const read_file = tool({
  description: "Reads a file.",
  inputSchema: jsonSchema({ type: "object", properties: { file_path: { type: "string" } }, required: ["file_path"] }),
  execute: ({ file_path }) => readFileSync(file_path, "utf8"),
});
const ask = mode === "stream" ? streamText : generateText;
const result = await ask({ model: openai("fast"), prompt, tools: { read_file }, stopWhen: stepCountIs(5) });
console.log(await result.text);
