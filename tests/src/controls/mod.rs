mod entry_points;
mod limits;
mod load;
mod observing;
mod outages;
mod real_outages;
mod unresponsive;
