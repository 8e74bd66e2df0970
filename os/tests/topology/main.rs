//! Machines that are given as file trees.

mod caches;
mod containers;
mod hosts;
mod tree;
