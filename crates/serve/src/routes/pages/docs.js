// Starts Swagger UI. Without a validator's URL it calls no other host.

Reflect.get(
  window,
  "SwaggerUIBundle",
)({
  url: "openapi.json",
  dom_id: "#swagger",
  validatorUrl: null,
  deepLinking: true,
  defaultModelsExpandDepth: 0,
});
