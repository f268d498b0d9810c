from django.db import models


class Entry(models.Model):
    text = models.TextField()


class ToShop:
    def db_for_write(self, model, **hints):
        return "shop"

    db_for_read = db_for_write
