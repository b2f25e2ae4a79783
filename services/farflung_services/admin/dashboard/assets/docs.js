// The API reference, drawn from the service's own OpenAPI specification.

import { $, html, useSavedTheme } from "./dom.js";

function typeOf(schema = {}) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return [html("a", { href: `#${name}` }, name)];
  }
  if (schema.anyOf) return schema.anyOf.flatMap((option, index) => [index ? " or " : "", ...typeOf(option)]);
  if (schema.enum || schema.const) return [(schema.enum ?? [schema.const]).map((v) => JSON.stringify(v)).join(" or ")];
  if (schema.properties) return ["an object with any of the fields below"];
  return schema.type === "array" ? ["list of ", ...typeOf(schema.items)] : [schema.type ?? "text"];
}

const fieldsOf = (schema) => Object.entries(schema?.properties ?? {}).map(([field, kind]) => [field, kind, kind.description]);
const bodyOf = (message) => message.content?.["application/json"]?.schema;

function card(id, title, description, rows) {
  const line = ([name, schema, note]) =>
    html("tr", {}, html("th", {}, name), html("td", {}, ...typeOf(schema)), html("td", {}, note ?? ""));
  const table = html("table", {}, ...rows.map(line));
  return html("section", { class: "card", id }, html("h3", {}, title), html("p", {}, description ?? ""), table);
}

function route(path, method, operation) {
  const body = operation.requestBody && bodyOf(operation.requestBody);
  return card(operation.operationId, `${method.toUpperCase()} ${path}`, operation.description, [
    ...(operation.parameters ?? []).map((one) => [`${one.name} (${one.in})`, one.schema, one.description]),
    ...(body ? [["body", body, body.examples && JSON.stringify(body.examples[0])]] : []),
    ...fieldsOf(body).map(([field, ...rest]) => [`body.${field}`, ...rest]),
    ...Object.entries(operation.responses).map(([code, reply]) => [code, bodyOf(reply), reply.description]),
  ]);
}

function model([name, schema]) {
  return card(name, name, schema.description, fieldsOf(schema));
}

useSavedTheme();
const specification = await (await fetch("openapi.json")).json();
$("#reference").append(
  html("p", {}, specification.info.description),
  html("h2", {}, "Routes"),
  ...Object.entries(specification.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => route(path, method, operation)),
  ),
  html("h2", {}, "Models"),
  ...Object.entries(specification.components.schemas).map(model),
);
