//! Shows text that users chose without letting it act on a terminal or a log.

use std::fmt::{self, Write};

/// Displays text with its control and invisible characters escaped.
pub(crate) struct Inert<'a>(pub(crate) &'a str);

impl fmt::Display for Inert<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

/// Whether `c` prints as nothing, or as a space without being one.
pub(crate) fn is_invisible(c: char) -> bool {
    c.is_control() || (!c.is_ascii() && c.escape_debug().len() > 1)
}

/// The start of `text`: enough to recognise it in an error message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Writes rows as left-aligned columns, with no newline after the last.
pub(crate) fn write_table(f: &mut fmt::Formatter<'_>, rows: &[Vec<String>]) -> fmt::Result {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(&widths);
        let line: String = cells.map(|(cell, width)| format!("{cell:width$}  ")).collect();
        line.trim_end().to_owned()
    });
    f.write_str(&lines.collect::<Vec<_>>().join("\n"))
}

/// Displays a size in PostgreSQL's units, which go by 1,024.
pub(crate) struct Bytes(pub(crate) u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["bytes", "kB", "MB", "GB", "TB", "PB", "EB"];
        let power = self.0.max(1).ilog(1024);
        match self.0 {
            1 => write!(f, "1 byte"),
            bytes => {
                let size = bytes as f64 / 1024_f64.powi(power as i32);
                write!(f, "{} {}", (size * 10.0).round() / 10.0, UNITS[power as usize])
            }
        }
    }
}
