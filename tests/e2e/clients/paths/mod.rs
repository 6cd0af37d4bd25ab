//! `--socket-lb=auto`.

mod choice;
mod records;
mod scene;
mod sight;
