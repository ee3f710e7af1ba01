"""Rules, and the alerts that they raise. Rules about one run are judged with its events, the others on a timer."""
