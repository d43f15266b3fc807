//! Line charts for the manual.

use plotters::prelude::*;

pub struct Series {
    pub name: &'static str,
    pub points: Vec<(f64, f64)>,
}

/// Draws `docs/<name>.svg`.
pub fn lines(name: &str, [title, x_label, y_label]: [&str; 3], series: &[Series]) -> anyhow::Result<()> {
    const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(110, 110, 110)];

    let path = format!("{}/../docs/{name}.svg", env!("CARGO_MANIFEST_DIR"));
    let points = || series.iter().flat_map(|series| &series.points);
    let (left, right, top) =
        points().fold((f64::MAX, 0.0, 1.0), |(left, right, top), &(x, y)| (x.min(left), x.max(right), y.max(top)));

    let canvas = SVGBackend::new(&path, (720, 360)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(title, ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(left..right, top * -0.02..top * 1.05)?;
    let whole = |value: &f64| format!("{value:.0}");
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(x_label).y_desc(y_label).label_style(("sans-serif", 15)).max_light_lines(0);
    mesh.x_label_formatter(&whole).y_label_formatter(&whole).draw()?;
    for (series, colour) in series.iter().zip(COLOURS) {
        let style = colour.stroke_width(3);
        chart
            .draw_series(LineSeries::new(series.points.iter().copied(), style))?
            .label(series.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15)).background_style(WHITE).draw()?;
    Ok(canvas.present()?)
}
