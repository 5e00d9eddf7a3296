// Looks up a row by its key, and prints the JSON answer. Run it with Java 11 or newer:
//
//     java examples/Lookup.java
//
// docs/serving.md publishes the table and starts the cluster.

import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

public class Lookup {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        long key = 6560819053698855451L; // Ada's key
        var request = HttpRequest.newBuilder(URI.create("http://127.0.0.1:8481/v1/tables/shoppers/lookup"))
            .POST(HttpRequest.BodyPublishers.ofString("{\"keys\": [\"" + Long.toUnsignedString(key) + "\"]}"))
            .build();
        var response = client.send(request, HttpResponse.BodyHandlers.ofString());
        if (response.statusCode() != 200) throw new IllegalStateException(response.body());
        System.out.println(response.body());
    }
}
