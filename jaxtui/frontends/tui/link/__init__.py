"""What joins the program to the app: the socket and the terminal. Start with `messages`."""
