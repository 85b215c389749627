"""What joins the program to the app: messages, the socket and the terminal."""
