//! Figures that fit a narrow column, and graphs of one line.

use std::time::Duration;

use subvisor_protocol::units::Usd;

/// In five cells: `45s`, `3m20s`, `42m`, `1h20m`, `3d`.
pub fn time(duration: Duration) -> String {
    match duration.as_secs() {
        s @ 0..60 => format!("{s}s"),
        s @ 60..600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ 600..3600 => format!("{}m", s / 60),
        s @ 3600..36_000 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s @ 36_000..172_800 => format!("{}h", s / 3600),
        s => format!("{}d", (s / 86_400).min(9999)),
    }
}

/// In four cells: `950`, `1.2k`, `34M`.
pub fn count(number: u64) -> String {
    scaled(number, 1000.0, ["", "k", "M", "G", "T", "P", "E"])
}

pub fn size(bytes: u64) -> String {
    scaled(bytes, 1024.0, ["B", "K", "M", "G", "T", "P", "E"])
}

fn scaled(number: u64, step: f64, units: [&str; 7]) -> String {
    let (mut figure, mut unit) = (number as f64, 0);
    while figure >= 999.5 {
        figure /= step;
        unit += 1;
    }
    format!("{figure:.*}{}", usize::from(unit > 0 && figure < 9.95), units[unit])
}

/// In six cells: `$0.04`, `$12.50`, `$340`.
pub fn money(usd: Usd) -> String {
    match f64::from(usd) {
        dollars @ ..99.995 => format!("${dollars:.2}"),
        dollars => format!("${}", count(dollars.round() as u64)),
    }
}

/// A bar for each figure, full at the largest of them or at `least_peak`.
pub fn graph(figures: &[u64], least_peak: u64) -> String {
    const BARS: [char; 8] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇'];
    let peak = figures.iter().copied().fold(least_peak.max(1), u64::max);
    figures.iter().map(|&figure| BARS[(u128::from(figure) * 7).div_ceil(peak.into()) as usize]).collect()
}
