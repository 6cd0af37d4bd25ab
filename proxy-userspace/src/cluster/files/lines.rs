//! Finds the lines of a file's fields. It reads the text again, which only a message is worth.

use std::fmt::Write as _;

use serde_saphyr::granit_parser::{Event, Parser};

use super::syntax::Document;

/// Longer paths are skipped, so that the work stays linear.
const LONGEST_PATH: usize = 1024;

enum Open {
    /// With the number of its next item.
    List(usize),
    Map {
        awaits_key: bool,
    },
}

/// Calls `visit` for each key and list item, with its document's first line, a path such as
/// `.items.3.spec`, and its own line.
pub fn of_nodes(text: &str, documents: &[Document<'_>], mut visit: impl FnMut(u64, &str, u64)) {
    if documents.iter().all(Document::is_verbatim) {
        // A stream of JSON is no YAML, though each of its documents is.
        for Document { line: start, json } in documents {
            walk(json, |path, line| visit(*start, path, start + line - 1));
        }
        return;
    }
    walk(text, |path, line| {
        let begun = &documents[..documents.partition_point(|it| it.line <= line)];
        begun.last().into_iter().for_each(|document| visit(document.line, path, line));
    });
}

fn walk(text: &str, mut visit: impl FnMut(&str, u64)) {
    // Each with the length of its own path.
    let (mut open, mut path) = (Vec::<(Open, usize)>::new(), String::new());
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let (scalar, opens) = match &event {
            Event::Scalar(text, ..) => (&**text, None),
            Event::Alias(_) => ("", None),
            Event::SequenceStart(..) => ("", Some(Open::List(0))),
            Event::MappingStart(..) => ("", Some(Open::Map { awaits_key: true })),
            Event::SequenceEnd | Event::MappingEnd => {
                open.pop();
                continue;
            }
            _ => continue,
        };
        let is_named = match open.last_mut() {
            Some((Open::List(next), length)) => {
                path.truncate(*length);
                *next += 1;
                write!(path, ".{}", *next - 1).is_ok()
            }
            Some((Open::Map { awaits_key }, length)) => {
                let is_key = std::mem::replace(awaits_key, !*awaits_key);
                if is_key {
                    path.truncate(*length);
                    path.extend([".", scalar]);
                }
                is_key
            }
            None => {
                path.clear();
                false
            }
        };
        if is_named && path.len() <= LONGEST_PATH {
            visit(&path, span.start.line() as u64);
        }
        open.extend(opens.map(|it| (it, path.len())));
    }
}
