"""Draws docs/speed.svg from the first table of docs/performance.md. Usage: chart.py"""

from pathlib import Path

DOCS = Path(__file__).resolve().parents[3] / "docs"
SERVERS = {"Hilt": "#d1495b", "llama.cpp": "#30638e", "OpenVINO GenAI": "#8d99ae"}
WORKLOADS = ["Decode", "Prefill", "Batch", "Long", "Agents"]
PRECISIONS = ["none", "int8", "int4"]
LEFT, TOP, COLUMN, ROW, BAR = 70, 55, 250, 56, 14


def speeds() -> dict[tuple[str, str], list[float]]:
    """Each server's figure, by precision and workload."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:]] for line in lines if line.startswith("| `")]
    return {(row[0], row[1]): [float(cell) for cell in row[2:5]] for row in rows if row[1] in WORKLOADS}


def text(x: float, y: float, label: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}">{label}</text>'


def bar(x: float, y: float, width: float, colour: str, label: str) -> str:
    shape = f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'
    return shape + text(x + width + 4, y + BAR - 4, label)


def main() -> None:
    table = speeds()
    parts = [bar(LEFT + 120 * nth, 8, BAR, colour, name) for nth, (name, colour) in enumerate(SERVERS.items())]
    parts.append(text(LEFT + 2 * COLUMN, 18, "Tokens a second; each row has its own scale"))
    parts += [text(LEFT + nth * COLUMN, TOP - 10, f"--quantization {name}") for nth, name in enumerate(PRECISIONS)]
    for row, workload in enumerate(WORKLOADS):
        y, scale = TOP + row * ROW, (COLUMN - 50) / max(max(table[name, workload]) for name in PRECISIONS)
        parts.append(text(8, y + 2 * BAR - 4, workload))
        for column, precision in enumerate(PRECISIONS):
            for nth, (speed, colour) in enumerate(zip(table[precision, workload], SERVERS.values(), strict=True)):
                parts.append(bar(LEFT + column * COLUMN, y + nth * BAR, speed * scale, colour, f"{speed:.0f}"))
    size = f'width="{LEFT + len(PRECISIONS) * COLUMN}" height="{TOP + len(WORKLOADS) * ROW}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    (DOCS / "speed.svg").write_text("\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
