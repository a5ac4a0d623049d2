//! Findings, message traces and filters, on excerpts of fixtures and on scripted conversations.

mod acks;
mod advice;
mod clusters;
mod docs;
mod event_mask;
mod filters;
mod incidents;
mod management;
mod proxies;
mod refusals;
mod thresholds;
mod timeouts;
mod topology;
mod traces;
