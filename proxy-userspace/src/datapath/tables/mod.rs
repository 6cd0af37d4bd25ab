//! The Service tables: what they hold, the order of writes, and reading them back.

mod arena;
mod audit;
pub mod backlog;
mod frontend_addresses;
pub mod grace;
pub mod keeper;
pub mod kernel;
mod lease;
pub mod mirror;
mod node;
pub mod peers;
mod prefilter;
#[cfg(test)]
mod shape_tests;
mod slots;
pub mod specs;
pub mod trials;
pub mod writer;
#[cfg(test)]
mod writer_tests;
