//! Bytes to documents: YAML or JSON, in UTF-8 or, as PowerShell writes it, UTF-16.

use std::borrow::Cow;

use serde_json::{Value, value::RawValue};
use serde_saphyr::{NonFiniteFloatPolicy, Spanned, budget, options};

use super::compact::Compact;

const MAX_DEPTH: usize = 64;
const MAX_DOCUMENTS: usize = 500_000;
/// In one object, which is all that is ever held as a tree. A slice of 1,000 endpoints has some 20,000.
const MAX_VALUES: usize = 500_000;
const MARK: char = '\u{feff}';

#[derive(Debug)]
pub struct Flaw {
    pub line: u64,
    pub message: String,
}

pub struct Document<'a> {
    pub line: u64,
    pub json: Cow<'a, str>,
}

impl Document<'_> {
    /// Whether the file has it as JSON.
    pub fn is_verbatim(&self) -> bool {
        matches!(self.json, Cow::Borrowed(_))
    }

    pub fn value(&self) -> Result<Value, String> {
        tree(&self.json)
    }
}

pub fn tree(json: &str) -> Result<Value, String> {
    if Shape::of(json).values > MAX_VALUES {
        return Err(format!("this object has more than {MAX_VALUES} values; split it"));
    }
    serde_json::from_str(json).map_err(|error| error.to_string())
}

#[derive(Default)]
struct Shape {
    values: usize,
    depth: usize,
}

impl Shape {
    fn of(json: &str) -> Self {
        let (mut shape, mut depth, mut is_quoted) = (Self::default(), 0_usize, false);
        let mut bytes = json.bytes();
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => _ = bytes.next(),
                b'"' => is_quoted = !is_quoted,
                _ if is_quoted => {}
                b'[' | b'{' => (depth, shape.values) = (depth + 1, shape.values + 1),
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => shape.values += 1,
                _ => {}
            }
            shape.depth = shape.depth.max(depth);
        }
        shape
    }
}

fn line_at(text: &[u8], offset: usize) -> u64 {
    1 + text[..offset.min(text.len())].iter().filter(|&&byte| byte == b'\n').count() as u64
}

pub fn text(bytes: &[u8]) -> Result<Cow<'_, str>, Flaw> {
    let flaw = |line| Flaw { line, message: "it is not text; save it as UTF-8".into() };
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit)))
            .map(Cow::from)
            .map_err(|_| flaw(1))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ if bytes.contains(&0) => {
            Err(flaw(line_at(bytes, bytes.iter().position(|&byte| byte == 0).unwrap_or(0))))
        }
        // Other encodings differ only in comments and annotations, since all that we read is ASCII.
        _ => {
            let text = String::from_utf8_lossy(bytes);
            // Files that were joined have a mark each.
            Ok(if text.contains(MARK) { text.replace(MARK, "").into() } else { text })
        }
    }
}

pub fn documents(text: &str) -> Result<Vec<Document<'_>>, Flaw> {
    if text.trim_start().starts_with(['{', '[']) {
        json(text).or_else(|flaw| yaml(text).map_err(|_| flaw))
    } else {
        yaml(text)
    }
}

fn too_deep() -> String {
    format!("it nests more than {MAX_DEPTH} deep")
}

fn too_many() -> String {
    format!("it has more than {MAX_DOCUMENTS} documents; split it")
}

fn json(text: &str) -> Result<Vec<Document<'_>>, Flaw> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let (mut documents, mut counted, mut line) = (Vec::new(), 0, 1);
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        (counted, line) = (start, line + line_at(&text.as_bytes()[counted..], start - counted) - 1);
        let Some(document) = stream.next() else { return Ok(documents) };
        if Shape::of(document.as_ref().map_or(&text[start..], |it| it.get())).depth > MAX_DEPTH {
            return Err(Flaw { line, message: too_deep() });
        }
        if documents.len() == MAX_DOCUMENTS {
            return Err(Flaw { line, message: too_many() });
        }
        let document = document.map_err(|error| Flaw {
            line: error.line() as u64,
            message: format!("it is not valid JSON: {error}"),
        })?;
        documents.push(Document { line, json: document.get().into() });
    }
}

fn yaml(text: &str) -> Result<Vec<Document<'static>>, Flaw> {
    // The file's size bounds these, but for aliases, which can multiply it.
    let most = text.len() + 1_000_000;
    let options = options! {
        // Otherwise a port called `on` or a namespace called `no` would be a boolean.
        strict_booleans: true,
        with_snippet: false,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,

        budget: budget! { max_depth: MAX_DEPTH, max_documents: MAX_DOCUMENTS, max_events: 2 * most, max_nodes: most, max_total_scalar_bytes: 2 * most, enforce_alias_anchor_ratio: false },
    };
    let documents: Vec<Spanned<Compact>> =
        serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| Flaw {
            line: error.location().map_or(1, |at| at.line()),
            message: match error.to_string() {
                cause if cause.contains("Depth") => too_deep(),
                cause if cause.contains("Documents") => too_many(),
                cause => format!("it is not valid YAML: {cause}"),
            },
        })?;
    let document =
        |it: Spanned<Compact>| Document { line: it.referenced.line(), json: it.value.0.into() };
    Ok(documents.into_iter().map(document).collect())
}
