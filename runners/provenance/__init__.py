"""What a trial used and where it ran: observing it, and telling later whether it has changed."""
