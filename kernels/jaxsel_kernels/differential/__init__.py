"""One linear mixed model per marker, with the markers on the last axis of every array."""
