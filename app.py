"""`python app.py [STORE...]` is the `dashtrain` command. The WSGI entry point is `app:server`."""

if __name__ == "__main__":
    from dashtrain.cli import main

    main()
else:
    from dashtrain import Settings, create_app

    server = create_app(None, Settings._from_environment()).server
