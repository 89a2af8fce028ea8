// Prints [name, schema, example] for Zod's common types, as Zod 4 and zod-to-json-schema write them.
import { z } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

function shared(z) {
  const tree = z.lazy(() => z.object({ children: z.array(tree) }));
  const pet = (kind) => z.object({ kind: z.literal(kind), age: z.number().int() });
  return {
    string: [z.string().min(1).max(20), "text"],
    email: [z.string().email(), "a.b@example.org"],
    url: [z.string().url(), "https://example.org/a?b=c"],
    uuid: [z.string().uuid(), "123e4567-e89b-42d3-a456-426614174000"],
    cuid: [z.string().cuid2(), "tz4a98xxat96iws9zmbrgj3a"],
    ulid: [z.string().ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
    base64: [z.string().base64(), "aGlsdA=="],
    datetime: [z.string().datetime(), "2024-02-29T10:30:00Z"],
    localDatetime: [z.string().datetime({ local: true }), "2024-02-29T10:30:00Z"],
    date: [z.string().date(), "2024-02-29"],
    duration: [z.string().duration(), "P1DT2H"],
    prefixed: [z.string().startsWith("a.").endsWith("/"), "a.b/"],
    regex: [z.string().regex(/^[A-Z]{2}-\d+$/), "AB-12"],
    integer: [z.number().int().positive(), 12],
    number: [z.number().min(0).max(1), 0.25],
    stepped: [z.number().multipleOf(0.5), 1.5],
    boolean: [z.boolean(), true],
    enum: [z.enum(["a", "b"]), "b"],
    nullish: [z.string().nullish(), null],
    defaulted: [z.number().default(1), 2],
    array: [z.array(z.boolean()).nonempty(), [true, false]],
    tuple: [z.tuple([z.string(), z.number()]), ["a", 1]],
    record: [z.record(z.string(), z.boolean()), { a: true }],
    enumRecord: [z.record(z.enum(["a", "b"]), z.boolean()), { a: true, b: false }],
    union: [z.union([z.boolean(), z.number()]), 1],
    tagged: [z.discriminatedUnion("kind", [pet("cat"), pet("dog")]), { kind: "dog", age: 3 }],
    recursive: [tree, { children: [{ children: [] }] }],
    any: [z.any(), [1, { a: null }]],
  };
}

const onlyInZod4 = {
  time: [z.iso.time(), "10:30"],
  ipv4: [z.ipv4(), "192.0.2.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  hostname: [z.hostname(), "example.org"],
  float: [z.float64(), -1.5],
  json: [z.json(), { a: [1] }],
  loose: [z.looseObject({ a: z.boolean() }), { a: true, b: 1 }],
};
const onlyInZod3 = { set: [z3.set(z3.boolean()), [true]], ip: [z3.string().ip(), "192.0.2.1"] };

const cases = [
  ...Object.entries({ ...shared(z), ...onlyInZod4 }).map(([name, [type, example]]) => [
    `zod4 ${name}`,
    z.toJSONSchema(z.object({ value: type })),
    example,
  ]),
  ...Object.entries({ ...shared(z3), ...onlyInZod3 }).map(([name, [type, example]]) => [
    `zod3 ${name}`,
    zodToJsonSchema(z3.object({ value: type })),
    example,
  ]),
];
console.log(JSON.stringify(cases));
