"""From labelled directories to the samples and pixels that training reads."""
