"""Line mode: the front end for pipes, scripts and dumb terminals."""
