"""What is stored and sent: settings, the layout, records, messages, keys and the wire format."""
