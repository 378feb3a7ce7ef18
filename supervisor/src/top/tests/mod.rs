//! The view on a test backend, with a clock that stands still.

mod keys;
mod scene;
mod screens;
