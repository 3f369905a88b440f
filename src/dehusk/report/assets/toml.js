// The verdict file: a writer, and a parser for the subset of TOML that such a file can contain.

const TOML_ESCAPES = { b: "\b", t: "\t", n: "\n", f: "\f", r: "\r", e: "\x1b", '"': '"', "\\": "\\" };
const TOML_STRING = /"""((?:\\[^]|[^\\])*?"{0,2})"""(?!")|'''([^]*?'{0,2})'''(?!')|"((?:\\.|[^"\\\n])*)"|'([^'\n]*)'/y;
const ENTRY_KEYS = ["feature", "concept", "reason", "verdict", "bears_on_security"];

// TOML has no escape for half a surrogate pair. Invisible characters are written as escapes.
function quoteToml(text) {
  const escapeCharacter = (character) => `\\U${character.codePointAt(0).toString(16).padStart(8, "0")}`;
  const escaped = text.replace(/\p{Cs}/gu, "\ufffd").replace(/["\\]/g, "\\$&");
  return `"${escaped.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, escapeCharacter)}"`;
}

function formatVerdictFile(entries) {
  const tables = entries.map(({ feature, concept, reason, bears_on_security }) =>
    `\n[[verdict]]\nfeature = ${quoteToml(feature)}\nconcept = ${quoteToml(concept)}\nreason = ${quoteToml(reason)}\n` +
    (bears_on_security === null ? "" : `bears_on_security = ${bears_on_security}\n`));
  return `# For the --verdicts option of dehusk.\nversion = 1\n${tables.join("")}`;
}

/** Return the TOML document `source` as an object. Throw an Error that names the line if it is malformed. */
function parseToml(source) {
  const text = source.replaceAll("\r\n", "\n");
  let offset = 0;

  function raiseError(expected) {
    throw new Error(`line ${text.slice(0, offset).split("\n").length}: expected ${expected}`);
  }
  function readToken(pattern) {
    const blank = /(?:\s+|#.*)*/y;
    blank.lastIndex = offset;
    pattern.lastIndex = offset += blank.exec(text)[0].length;
    const match = pattern.exec(text);
    if (match) offset = pattern.lastIndex;
    return match;
  }
  function decodeEscapes(content) {
    return content.replace(/\\(?:[ \t]*\n\s*|(x\w{2}|u\w{4}|U\w{8})|([^]))/g, (_, code, character) => {
      if (code) return String.fromCodePoint(Number(`0x${code.slice(1)}`));
      return character ? TOML_ESCAPES[character] ?? raiseError("a valid escape sequence") : "";
    });
  }
  function readString() {
    const match = readToken(TOML_STRING);
    if (!match) return null;
    const [basic, literal] = [match[1]?.replace(/^\n/, "") ?? match[3], match[2]?.replace(/^\n/, "") ?? match[4]];
    return literal ?? decodeEscapes(basic);
  }
  function readAssignment(table) {
    const key = readString() ?? readToken(/[\w-]+/y)?.[0] ?? raiseError("a key");
    if (key in table) raiseError(`one value for ${key}`);
    if (!readToken(/=/y)) raiseError("=");
    table[key] = readValue();
  }
  function readItems(closingBracket, readItem) {
    while (!readToken(closingBracket)) {
      readItem();
      readToken(/,/y);
    }
  }
  function readValue() {
    if (readToken(/\[/y)) {
      const items = [];
      readItems(/\]/y, () => items.push(readValue()));
      return items;
    }
    if (readToken(/\{/y)) {
      const table = Object.create(null);
      readItems(/\}/y, () => readAssignment(table));
      return table;
    }
    return readString() ?? JSON.parse(readToken(/(?:true|false|[1-9]\d*|0)\b/y)?.[0] ?? raiseError("a value"));
  }

  const root = Object.create(null);
  let table = root;
  while (!readToken(/$/y)) {
    if (readToken(/\[\[\s*verdict\s*\]\]/y)) (root.verdict ??= []).push(table = Object.create(null));
    else readAssignment(table);
  }
  return root;
}

/** Return the entries of the verdict file `source`. `verdictsByConcept` is a Map of the valid concepts. */
function parseVerdictFile(source, verdictsByConcept) {
  const { version = 1, verdict: entries = [], ...otherKeys } = parseToml(source);
  if (version !== 1) throw new Error(`its version is ${version}, and this page reads version 1`);
  if (Object.keys(otherKeys).length || !Array.isArray(entries)) throw new Error("it is not a verdict file");
  return entries.map((entry, index) => {
    const { feature, concept, reason, verdict, bears_on_security = null } = entry;
    const problems = [
      [typeof feature !== "string", "no feature"],
      [!verdictsByConcept.has(concept), `the unknown concept ${concept}`],
      [typeof reason !== "string" || !reason.trim(), "no reason"],
      [verdict && verdict !== verdictsByConcept.get(concept), "a verdict that contradicts its concept"],
      [![null, true, false].includes(bears_on_security), "a bears_on_security that is not true or false"],
      [Object.keys(entry).some((key) => !ENTRY_KEYS.includes(key)), "an unknown key"],
    ];
    const problem = problems.find(([isPresent]) => isPresent);
    if (problem) throw new Error(`entry ${index + 1} has ${problem[1]}`);
    return { feature, concept, reason, bears_on_security };
  });
}
