//! What `doctor` has found, and how that is printed.

use anyhow::Result;
use serde::Serialize;

use crate::cli::output::{Found, Page, UNCHECKED};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Unchecked,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    detail: String,
    remedy: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Findings {
    ok: bool,
    findings: Vec<Finding>,
}

impl Findings {
    pub fn ok(&mut self, check: &'static str, detail: impl Into<String>) {
        self.findings.push(Finding {
            check,
            level: Level::Ok,
            detail: detail.into(),
            remedy: None,
        });
    }

    /// `why` it could not be checked.
    pub fn skip(&mut self, check: &'static str, why: &str) {
        let detail = format!("not checked, since {why}");
        self.findings.push(Finding { check, level: Level::Unchecked, detail, remedy: None });
    }

    /// Every error of ours ends in its remedy, after a semicolon.
    pub fn note(&mut self, check: &'static str, level: Level, text: &str) {
        let (detail, remedy) =
            text.rsplit_once("; ").unwrap_or((text, "correct that, and run this again"));
        self.findings.push(Finding {
            check,
            level,
            detail: detail.into(),
            remedy: Some(remedy.into()),
        });
    }

    pub fn warn(&mut self, check: &'static str, trouble: Option<String>, fine: &str) {
        match trouble {
            Some(text) => self.note(check, Level::Warn, &text),
            None => self.ok(check, fine),
        }
    }

    pub fn require<T>(
        &mut self,
        check: &'static str,
        tried: Result<T>,
        fine: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        tried
            .inspect(|it| self.ok(check, fine(it)))
            .inspect_err(|error| self.note(check, Level::Fail, &format!("{error:#}")))
            .ok()
    }

    /// Settles whether anything would stop the agent or its Services, and returns that.
    pub fn conclude(&mut self) -> Found {
        self.ok = self.findings.iter().all(|it| it.level != Level::Fail);
        Found::trouble_if(!self.ok)
    }

    pub fn write(&self, page: &mut Page) {
        let those = |level| {
            let mut checks = Vec::from_iter(
                self.findings.iter().filter(|it| it.level == level).map(|it| it.check),
            );
            checks.dedup();
            Some(checks.join(", ")).filter(|all| !all.is_empty())
        };
        page.line(match (those(Level::Fail), those(Level::Warn), those(Level::Unchecked)) {
            (Some(failed), ..) => format!("FAIL: socklb cannot serve here; see {failed}"),
            (_, Some(warned), _) => format!("WARN: socklb can run here; first see {warned}"),
            (.., Some(unchecked)) => format!("ok: socklb can run here; not checked: {unchecked}"),
            _ => "ok: socklb can run here".into(),
        });
        page.line("");
        let rows = self.findings.iter().flat_map(|finding| {
            let first = [
                ["ok", UNCHECKED, "WARN", "FAIL"][finding.level as usize],
                finding.check,
                &finding.detail,
            ]
            .map(String::from);
            [first].into_iter().chain(
                finding
                    .remedy
                    .iter()
                    .map(|remedy| [String::new(), String::new(), format!("Remedy: {remedy}")]),
            )
        });
        page.table(0, rows);
    }
}
