//! Draws results as SVG: three charts side by side, on logarithmic axes.

use super::row::Row;
use crate::units::Size;

const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
/// The side of a chart's square, and the room around it.
const SIDE: f64 = 300.0;
const MARGIN: f64 = 60.0;

type Figure = fn(&Row) -> f64;

const CHARTS: [(&str, Figure); 3] = [
    ("Median latency (µs)", |row| row.p50_us),
    ("Million messages a second", |row| row.messages_per_second / 1e6),
    ("Bandwidth (GB/s)", |row| row.bytes_per_second / 1e9),
];

pub fn draw(rows: &[Row]) -> String {
    let lines: Vec<_> = rows.chunk_by(|one, next| (one.path, &one.op) == (next.path, &next.op)).collect();
    let (width, height) = (3.0 * (SIDE + MARGIN) + 3.0 * MARGIN, SIDE + 2.0 * MARGIN);
    let mut svg = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" "#),
        r#"font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>"#.into(),
    ];
    for (index, (title, figure)) in CHARTS.into_iter().enumerate() {
        svg.push(format!(r#"<g transform="translate({} {MARGIN})">"#, MARGIN + index as f64 * (SIDE + MARGIN)));
        svg.push(format!(r#"<text y="-16" font-weight="bold">{title}</text>"#));
        chart(&mut svg, rows, &lines, figure);
        svg.push("</g>".into());
    }
    for (index, (line, colour)) in lines.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let (x, y, Row { path, op, .. }) = (width - 2.5 * MARGIN, MARGIN + 18.0 * index as f64, &line[0]);
        svg.push(format!(r#"<text x="{x}" y="{y}" fill="{colour}">● {path} {op}</text>"#));
    }
    svg.join("\n") + "\n</svg>\n"
}

fn chart(svg: &mut Vec<String>, rows: &[Row], lines: &[&[Row]], figure: Figure) {
    let across = Axis::over(rows.iter().map(|row| row.size.max(1) as f64), 32.0);
    let up = Axis::over(rows.iter().map(figure), 10.0);
    for (size, x) in across.marks() {
        svg.push(format!(r##"<path d="M{x:.1} 0V{SIDE}" stroke="#ddd"/>"##));
        svg.push(format!(
            r#"<text x="{x:.1}" y="{}" text-anchor="middle">{}</text>"#,
            SIDE + 18.0,
            Size(size as usize)
        ));
    }
    for (value, height) in up.marks() {
        let y = SIDE - height;
        svg.push(format!(r##"<path d="M0 {y:.1}H{SIDE}" stroke="#ddd"/>"##));
        svg.push(format!(r#"<text x="-6" y="{:.1}" text-anchor="end">{}</text>"#, y + 4.0, value as f32));
    }
    for (line, colour) in lines.iter().zip(COLOURS.iter().cycle()) {
        let mut points = String::new();
        for row in line.iter().filter(|row| figure(row) > 0.0) {
            let (x, y) = (across.place(row.size.max(1) as f64), SIDE - up.place(figure(row)));
            svg.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#));
            points += &format!("{x:.1},{y:.1} ");
        }
        svg.push(format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
    }
}

/// A logarithmic axis from one power of its base to another.
struct Axis {
    base: f64,
    low: i32,
    high: i32,
}

impl Axis {
    fn over(values: impl Iterator<Item = f64> + Clone, base: f64) -> Self {
        let powers = values.filter(|&value| value > 0.0).map(|value| value.log(base));
        let low = powers.clone().map(|power| power.floor() as i32).min().unwrap_or(0);
        Self { base, low, high: powers.map(|power| power.ceil() as i32).fold(low + 1, i32::max) }
    }

    fn place(&self, value: f64) -> f64 {
        SIDE * (value.log(self.base) - f64::from(self.low)) / f64::from(self.high - self.low)
    }

    /// Each power, and its place.
    fn marks(&self) -> impl Iterator<Item = (f64, f64)> {
        (self.low..=self.high).map(|power| self.base.powi(power)).map(|value| (value, self.place(value)))
    }
}
