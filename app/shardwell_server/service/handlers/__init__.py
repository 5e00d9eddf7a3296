"""The request handlers, by subject. Each class adds its methods to a `HandlerTable`."""
