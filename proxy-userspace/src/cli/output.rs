//! What the commands print: aligned text, or JSON. Text from the cluster is always escaped.

use std::{
    env,
    fmt::Display,
    io::{ErrorKind, IsTerminal as _, Write as _, stdout},
};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::escape::Escaped;

/// How a command that worked ends.
pub enum Found {
    Nothing,
    Trouble,
}

impl Found {
    pub fn trouble_if(is_wrong: bool) -> Self {
        if is_wrong { Self::Trouble } else { Self::Nothing }
    }
}

#[derive(Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn show<T: Serialize>(
        &self,
        result: &T,
        as_text: impl FnOnce(&T, &mut Page),
    ) -> Result<()> {
        let mut page = Page::default();
        if self.json {
            page.0 = serde_json::to_string_pretty(result)? + "\n";
        } else {
            as_text(result, &mut page);
        }
        print(&page.0).map(drop)
    }
}

/// Returns whether anyone still reads.
pub fn print(text: &str) -> Result<bool> {
    match stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        printed => Ok(printed.map(|()| true)?),
    }
}

/// The words that are coloured where a cell or line begins with them.
const COLOURS: [(&str, u8); 7] = [
    ("ok", 32),
    ("HEALTHY", 32),
    ("WARN", 33),
    ("FAIL", 31),
    ("UNHEALTHY", 31),
    ("DETACHED", 31),
    ("SHADOWED", 31),
];

fn coloured(text: &str) -> String {
    let word = text.split([' ', ':']).next().unwrap_or_default();
    let is_wanted =
        || stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
    match COLOURS.iter().find(|(it, _)| *it == word).filter(|_| is_wanted()) {
        Some((_, code)) => format!("\x1b[{code}m{word}\x1b[0m{}", &text[word.len()..]),
        None => text.to_owned(),
    }
}

#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn line(&mut self, text: impl Display) {
        self.0 += &(coloured(&Escaped(&text.to_string()).to_string()) + "\n");
    }

    /// A blank line and a title, unless it is the first.
    pub fn section(&mut self, title: impl Display) {
        if !self.0.is_empty() {
            self.0.push('\n');
        }
        self.line(title);
    }

    pub fn table<const N: usize>(
        &mut self,
        indent: usize,
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        self.widening_table(indent, &mut [0; N], rows);
    }

    /// For a table that is printed in parts. No column is narrower than it was in the last.
    pub fn widening_table<const N: usize>(
        &mut self,
        indent: usize,
        widths: &mut [usize; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let rows: Vec<_> =
            rows.into_iter().map(|row| row.map(|cell| Escaped(&cell).to_string())).collect();
        for (column, width) in widths.iter_mut().enumerate() {
            *width = rows.iter().map(|row| row[column].chars().count()).fold(*width, usize::max);
        }
        for row in rows {
            let pad = |(cell, width): (&String, usize)| {
                coloured(cell) + &" ".repeat(width + 2 - cell.chars().count())
            };
            let line = " ".repeat(indent) + &String::from_iter(row.iter().zip(*widths).map(pad));
            self.0 += line.trim_end();
            self.0.push('\n');
        }
    }

    /// One value on a line of its own.
    pub fn json(&mut self, value: &impl Serialize) -> Result<()> {
        self.0 += &serde_json::to_string(value)?;
        self.0.push('\n');
        Ok(())
    }

    /// Prints what it has, and forgets that.
    pub fn flush(&mut self) -> Result<()> {
        if print(&std::mem::take(&mut self.0))? { Ok(()) } else { Err(Unread.into()) }
    }

    /// Replaces what the terminal shows, with as much as fits.
    pub fn fill_screen(&self) -> Result<()> {
        let size = rustix::termios::tcgetwinsize(stdout()).map_or(0, |size| size.ws_row.into());
        let (lines, room) = (self.0.lines().count(), if size < 3 { usize::MAX } else { size - 1 });
        let shown = if lines > room { room - 1 } else { lines };
        let mut screen = Self("\x1b[H\x1b[J".into());
        self.0.split_inclusive('\n').take(shown).for_each(|line| screen.0 += line);
        if shown < lines {
            screen.line(format!("and {} more lines, which --once prints", lines - shown));
        }
        screen.flush()
    }
}

/// Whoever read the output has gone, which ends a command with no error.
#[derive(Debug, thiserror::Error)]
#[error("the output is no longer read")]
pub struct Unread;

/// For what is no part of the result.
pub fn remark(text: impl Display) {
    eprintln!("{}", Escaped(&text.to_string()));
}

/// An address, with whichever of its names are known.
pub fn named(address: impl Display, names: &[Option<&str>]) -> String {
    match Vec::from_iter(names.iter().copied().flatten()).join(", ") {
        none if none.is_empty() => address.to_string(),
        names => format!("{address} ({names})"),
    }
}

#[derive(Serialize)]
pub struct ProcessName {
    pub pid: u32,
    pub command: String,
}

impl Display for ProcessName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}[{}]", self.command, self.pid)
    }
}

/// The word for a check that was not made.
pub const UNCHECKED: &str = "--";

/// The first `most` of them, and how many more there are.
pub fn some_of(items: &[impl Display], most: usize) -> String {
    let shown = Vec::from_iter(items.iter().take(most).map(ToString::to_string)).join(", ");
    match items.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
