"""Work that goes on beside training, and never holds it up."""
