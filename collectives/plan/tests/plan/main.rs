//! Tests of the crate's public interface, in one binary so that it links once.

mod algorithms;
mod compress;
mod drafts;
mod files;
mod geometry;
mod hierarchical;
mod lower;
mod nics;
mod ordering;
mod scale;
mod simulation;
mod support;
mod table;
mod tuning;
mod violations;
