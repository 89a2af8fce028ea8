//! The files of the console, and those that Hilt adds to Swagger UI.

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, media type and text.
pub(super) const FILES: &[(&str, &str, &str)] = &[
    ("/", HTML, include_str!("console.html")),
    ("/console/api.js", SCRIPT, include_str!("api.js")),
    ("/console/charts.js", SCRIPT, include_str!("charts.js")),
    ("/console/console.css", CSS, include_str!("console.css")),
    ("/console/console.js", SCRIPT, include_str!("console.js")),
    ("/console/dom.js", SCRIPT, include_str!("dom.js")),
    ("/console/settings.js", SCRIPT, include_str!("settings.js")),
    ("/console/turns.js", SCRIPT, include_str!("turns.js")),
    ("/docs", HTML, include_str!("docs.html")),
    ("/docs/docs.js", SCRIPT, include_str!("docs.js")),
];
