//! Keeps text from the cluster harmless in logs and on terminals.

use std::fmt::{self, Write as _};

/// Text that cannot start a new line, steer a terminal or reorder what is around it.
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return f.write_str(self.0);
        }
        self.0.chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_not_obeyed() {
        let shown = Escaped("é \"a\"\n\x1b[2J\u{202e}").to_string();
        assert_eq!(shown, r#"é "a"\n\u{1b}[2J\u{202e}"#);
    }
}
